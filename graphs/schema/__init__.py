"""What a graph is made of: names, kinds, tables, records and term matrices."""
