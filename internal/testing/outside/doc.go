// Package outside holds the tests that meet the module as others do: fetched
// into a module of their own, as a peer of the first release, and under a test
// suite that it did not write.
//
// The code under test runs in other programs, so these tests are left out
// under the race detector.
package outside
