"""Keys, and all the encryption that is done with them."""
