//go:build linux

package verbs_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/internal/testing/verbstest"
	"github.com/ringlane/ringlane/verbs"
	"github.com/ringlane/ringlane/verbs/conformance"
)

func TestMain(m *testing.M) { proctest.Main(m) }

func TestLabRXE(t *testing.T) { verbstest.Run(t, "rxe") }

// dropper gives up root, and then uses a context from before and one from after
// on several threads, since each thread now has credentials of its own.
var dropper = proctest.Register("dropper", func([]string) error {
	before, err := verbs.Open("")
	if err != nil {
		return err
	}
	if err := errors.Join(conformance.SelfTest(context.Background(), before), syscall.Setuid(65534)); err != nil {
		return err
	}
	after, err := verbs.Open("")
	if err != nil {
		return err
	}
	var wg sync.WaitGroup
	errs := make([]error, 8)
	for i := range errs {
		wg.Go(func() {
			runtime.LockOSThread()
			errs[i] = errors.Join(conformance.SelfTest(context.Background(), before), conformance.SelfTest(context.Background(), after))
		})
	}
	wg.Wait()
	return errors.Join(errors.Join(errs...), before.Close(), after.Close())
})

func TestLabWorksAfterSetuid(t *testing.T) {
	labtest.Need(t)
	labtest.Self.Run(t, dropper.Cmd())
}

func TestLabFailedCallsLeakNothing(t *testing.T) {
	labtest.Need(t)
	leaktest.Check(t)
	failEachCall(t)
	labtest.Self.AwaitIdle(t)
}
