"""From a request to a reply: prompts, routing and admission."""
