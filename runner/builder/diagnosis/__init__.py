"""Finding the op that a build fails on, and the evidence to hand to whoever can mend it."""
