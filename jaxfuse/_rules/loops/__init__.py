"""Work leaves a loop, or the loop stores less."""
