module github.com/ringlane/ringlane

go 1.26.0

require (
	github.com/cespare/xxhash/v2 v2.3.0
	github.com/klauspost/cpuid/v2 v2.4.2
	golang.org/x/net v0.64.0
	golang.org/x/sys v0.50.0
)
