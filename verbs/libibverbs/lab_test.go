//go:build linux

package libibverbs_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/proctest"
	"github.com/ringlane/ringlane/verbs/internal/verbstest"
	"github.com/ringlane/ringlane/verbs/libibverbs"
)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabLibibverbs(t *testing.T) { verbstest.Run(t, libibverbs.Name) }
