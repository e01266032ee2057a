"""What has nothing to do with search: optional libraries, and the wording of messages."""
