// Package doctest type-checks every Go snippet in the README and the docs. It
// is in the examples module, which requires the libraries that they show.
//
// A snippet is a whole file, or declarations followed by statements. It need
// not import packages, or use what it declares. A comment on the line before
// its fence, which readers do not see, declares what else it uses:
//
//	<!-- go: var ctx context.Context; func handle([]byte) -->
package doctest
