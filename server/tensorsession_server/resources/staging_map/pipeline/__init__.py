"""What makes maps the stages of a pipeline: consumer groups, takes by field, and commits with their outputs."""
