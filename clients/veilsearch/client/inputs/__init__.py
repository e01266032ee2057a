"""What callers pass in: arguments, filters and metadata, checked and converted before anything is sent."""
