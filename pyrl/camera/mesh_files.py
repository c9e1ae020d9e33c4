"""Reads mesh and texture files."""
