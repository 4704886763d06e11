"""Many questions totalled by one field, against control questions, with intervals."""
