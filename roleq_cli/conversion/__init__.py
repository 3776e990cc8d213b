"""Turning a language model into ternary planes with the help of text: a file for each stage."""
