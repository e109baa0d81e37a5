//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `unary: 1048576 bytes echoed under tls
streaming: 20 messages echoed
during the graceful stop: 20 messages echoed
`

var program = proctest.Register("grpc", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) { exampletest.OnHost(t, program, output) }

func TestLabExample(t *testing.T) { exampletest.InLab(t, program, output) }
