"""What the ops share that take x, two masks and some weights, and return x's shape."""
