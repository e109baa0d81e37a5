//go:build linux

package libibverbs_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/internal/testing/verbstest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/libibverbs"
)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabLibibverbs(t *testing.T) { verbstest.Run(t, libibverbs.Name) }

// TestLabStreamOnLibibverbs runs the stream suite with every end on libibverbs: peers inherit the setting.
func TestLabStreamOnLibibverbs(t *testing.T) {
	labtest.Need(t)
	t.Setenv("RINGLANE_PROVIDER", libibverbs.Name)
	devices, err := verbs.Devices()
	streamtest.Must(t, err)
	shared, err := devices[0].OpenShared() // the context that the link will get
	streamtest.Must(t, err)
	streamtest.Equal(t, "the provider", shared.Provider(), libibverbs.Name)
	streamtest.Must(t, shared.Release())
	streamtest.Run(t, streamtest.Lab())
}
