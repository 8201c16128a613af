"""Opening saved files. It rebuilds methods and streams, and so lies above them."""
