"""The file format: nested records of arrays and labels as netCDF. It knows no posterior."""
