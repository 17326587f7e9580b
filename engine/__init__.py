"""What both roles need: models, the block pool, the step loop and sampling."""
