//go:build linux

package main

import (
	"testing"

	"github.com/ringlane/ringlane/examples/internal/exampletest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

const output = `stored 1048576 bytes
4 readers got the same bytes
no value for "missing"
`

var program = proctest.Register("blobstore", example.Run)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestExample(t *testing.T) { exampletest.OnHost(t, program, output) }

func TestLabExample(t *testing.T) { exampletest.InLab(t, program, output) }
