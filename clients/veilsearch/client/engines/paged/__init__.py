"""The engine of every scheme but `oblivious`: records lie in immutable pages, which a scheme lays out."""
