// Package endtoend holds the tests of package grpcdirect. They are apart from
// it so that go mod tidy in a user's module does not fetch what they import.
package endtoend
