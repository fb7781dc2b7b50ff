"""The hardware probe, the machine profile that it stores, and the roofs that follow from that profile."""
