//go:build linux

package transport_test

import (
	"testing"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// The suite holds on cards with few inline bytes or none. Only a long run takes all of it.
func TestStreamModelInline(t *testing.T) {
	for _, c := range []struct {
		name   string
		inline int
		part   int
	}{{"0", model.IgnoresInline, 0}, {"96", 96, 1}} {
		t.Run(c.name, func(t *testing.T) {
			startModel(t, model.Card{MaxInline: c.inline})
			if labtest.Long() {
				runInEveryMode(t, modelLink)
			} else {
				st.RunPart(t, modelLink, c.part, 5)
			}
		})
	}
}
