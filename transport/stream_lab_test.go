//go:build linux

package transport_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/labtest"
	st "github.com/ringlane/ringlane/internal/streamtest"
)

func TestLabStream(t *testing.T) {
	labtest.Need(t)
	st.Run(t, st.Lab())
}
