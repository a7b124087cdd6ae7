"""OpenTelemetry traces: `spans` reads OTLP, `content` reads what each library records, and `calls` makes turns."""
