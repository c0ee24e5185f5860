"""Source checkpoints under transformers, which jobs verify artifacts against. This is not a job."""

import torch
import transformers

from modelyard.core import machine


def prepare_transformers() -> None:
    """Use every core, and keep transformers' notices and progress bars out of the log."""
    torch.set_num_threads(machine.cores())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
