"""An MDP's objective over a ball of parameters: suprema of the error, and stationary points."""
