"""Heavy work, run as `python -m modelyard.jobs KIND INPUT OUTPUT`. No job opens the database."""
