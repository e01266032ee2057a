"""The engine of `oblivious`: Path ORAM, in which one client holds the state and every read also writes."""
