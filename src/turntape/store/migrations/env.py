from alembic import context

# A separate version table, because the database may be shared with another application that uses Alembic.
context.configure(connection=context.config.attributes["connection"], version_table="turntape_version")
context.run_migrations()
