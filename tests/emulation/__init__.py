"""Tests of the emulator and of the stand-in driver."""
