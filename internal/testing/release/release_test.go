//go:build linux && !race

package release

import (
	"strings"
	"testing"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
)

func TestProgramsComeFromTheirVersionAndJoinTheModel(t *testing.T) {
	model.Start(t)
	for _, v := range []Version{First, Today} {
		p := proctest.Start(t, v.Cmd(t, "hello")())
		if file := p.Line(); strings.Contains(file, Commit) != (v == First) {
			t.Errorf("%s was compiled from %s", v, file)
		}
		if device := p.Line(); device != model.DeviceName {
			t.Errorf("%s sees %q, want the model's device", v, device)
		}
		p.Success()
	}
}
