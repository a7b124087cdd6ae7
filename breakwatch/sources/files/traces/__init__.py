"""OpenTelemetry traces. `spans` reads OTLP, `exports` other forms, and `events` what was sent as logs. `libraries`
renames what some libraries record, `content` reads it, and `calls` makes turns."""
