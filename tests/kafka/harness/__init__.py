"""Starts clusters of Rangelog and of Apache Kafka, and fetches the programs that the cases run against them."""
