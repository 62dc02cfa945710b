"""The public functions, which `nzpass` exports."""
