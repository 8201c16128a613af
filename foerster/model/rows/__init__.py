"""What a model means on other rows than the fitted ones."""
