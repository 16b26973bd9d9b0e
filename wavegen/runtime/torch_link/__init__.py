"""The link to torch: its private names, what it is doing around a call, and which of its tensors are plain memory."""
