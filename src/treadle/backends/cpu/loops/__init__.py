"""The code of loop nests, and of whole loops over them."""
