//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `100 calls at once: the squares add up to 328350
1048576 bytes echoed
`

var program = proctest.Register("netrpc", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) { exampletest.OnHost(t, program, output) }

func TestLabExample(t *testing.T) { exampletest.InLab(t, program, output) }
