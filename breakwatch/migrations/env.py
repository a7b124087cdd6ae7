"""Run by Alembic. It leaves logging alone, which belongs to the host."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True, render_as_batch=True)
context.run_migrations()
