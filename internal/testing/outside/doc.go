// Package outside holds the tests that meet the module as others do: under a
// test suite that it did not write, and fetched into a module of their own.
// They are long runs.
package outside
