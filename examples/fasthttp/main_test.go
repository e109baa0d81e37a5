//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `/echo: 64 bytes echoed as request 1 of its connection
/echo: 1048576 bytes echoed as request 2 of its connection
/stop: 64 bytes echoed as request 3 of its connection
`

var program = proctest.Register("fasthttp", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) { exampletest.OnHost(t, program, output) }

func TestLabExample(t *testing.T) { exampletest.InLab(t, program, output) }
