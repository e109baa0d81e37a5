//go:build linux

package transport_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func TestMain(m *testing.M) { proctest.Main(m) }
