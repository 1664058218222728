"""The spec, and the tools that hold the code to it. Not part of the installed package."""
