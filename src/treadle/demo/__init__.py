"""The character-level GPT that `treadle demo` trains. It uses only public names, and has none of its own."""
