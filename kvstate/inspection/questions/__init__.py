"""The questions that `Inspector` answers, a module for each, with the types of the answers."""
