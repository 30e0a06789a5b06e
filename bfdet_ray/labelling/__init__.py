"""The Ray Data stages that turn photos into labels."""
