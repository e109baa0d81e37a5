//go:build linux && !race

package verbs_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/verbstest"
)

func TestLabNoAllocation(t *testing.T) { verbstest.NoAllocation(t, "rxe") }
