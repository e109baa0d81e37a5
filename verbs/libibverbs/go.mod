module github.com/ringlane/ringlane/verbs/libibverbs

go 1.26.0

require (
	github.com/ringlane/ringlane v0.0.0
	golang.org/x/sys v0.50.0
)

require github.com/ebitengine/purego v0.11.3

replace github.com/ringlane/ringlane => ../..
