"""Writing a packed model as a GGUF file that stock llama.cpp runs."""
