"""What was sent: a request parsed into a prompt, how two prompts differ, and which earlier ones it belongs with."""
