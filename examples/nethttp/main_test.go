//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `/echo: 1048576 bytes sent over HTTP/1.1, served over HTTP/1.1
/echo: 1048576 bytes sent over HTTP/2.0, served over HTTP/2.0
/proxy: 1048576 bytes sent over HTTP/1.1, served over HTTP/2.0
/socket: "hello" echoed over a WebSocket
/stop: 1048576 bytes sent over HTTP/1.1, served over HTTP/1.1
`

var program = proctest.Register("nethttp", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) { exampletest.OnHost(t, program, output) }

func TestLabExample(t *testing.T) { exampletest.InLab(t, program, output) }
