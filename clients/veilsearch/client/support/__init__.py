"""What has nothing to do with search: durable files, optional libraries and the wording of messages."""
