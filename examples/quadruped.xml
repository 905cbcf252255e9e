<!-- An 11 kg quadruped with three position servos in each leg. Only its feet collide, and only with the floor. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" armature="0.01" damping="0.2"/>
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.3 0.35 0.4 1"/>
    <position kp="40" kv="1" forcerange="-25 25" inheritrange="1"/>
    <default class="roll"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="pitch"><joint range="-1 3"/></default>
    <default class="knee"><joint range="-2.7 -0.5"/></default>
    <default class="hip"><geom type="sphere" size="0.045" mass="0.6"/></default>
    <default class="thigh"><geom fromto="0 0 0 0 0 -0.2" size="0.02" mass="0.7"/></default>
    <default class="shin"><geom fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.15"/></default>
    <default class="foot"><geom type="sphere" pos="0 0 -0.2" size="0.022" mass="0.05" contype="1"/></default>
  </default>
  <worldbody>
    <light pos="0 0 3" directional="true"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" rgba="0.8 0.8 0.8 1"/>
    <body name="trunk" pos="0 0 0.43">
      <freejoint/>
      <geom type="box" size="0.19 0.06 0.05" mass="5" rgba="0.9 0.6 0.1 1"/>
      <site name="imu"/>
      <body name="front_left_hip" pos="0.19 0.05 0">
        <joint name="front_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_left_thigh" pos="0 0.07 0">
          <joint name="front_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_left_shin" pos="0 0 -0.2">
            <joint name="front_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_left" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.19 -0.05 0">
        <joint name="front_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="front_right_thigh" pos="0 -0.07 0">
          <joint name="front_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="front_right_shin" pos="0 0 -0.2">
            <joint name="front_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="front_right" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.19 0.05 0">
        <joint name="rear_left_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_left_thigh" pos="0 0.07 0">
          <joint name="rear_left_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_left_shin" pos="0 0 -0.2">
            <joint name="rear_left_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_left" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.19 -0.05 0">
        <joint name="rear_right_roll" class="roll"/>
        <geom class="hip"/>
        <body name="rear_right_thigh" pos="0 -0.07 0">
          <joint name="rear_right_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="rear_right_shin" pos="0 0 -0.2">
            <joint name="rear_right_knee" class="knee"/>
            <geom class="shin"/>
            <geom name="rear_right" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="front_left_roll" joint="front_left_roll"/>
    <position name="front_left_pitch" joint="front_left_pitch"/>
    <position name="front_left_knee" joint="front_left_knee"/>
    <position name="front_right_roll" joint="front_right_roll"/>
    <position name="front_right_pitch" joint="front_right_pitch"/>
    <position name="front_right_knee" joint="front_right_knee"/>
    <position name="rear_left_roll" joint="rear_left_roll"/>
    <position name="rear_left_pitch" joint="rear_left_pitch"/>
    <position name="rear_left_knee" joint="rear_left_knee"/>
    <position name="rear_right_roll" joint="rear_right_roll"/>
    <position name="rear_right_pitch" joint="rear_right_pitch"/>
    <position name="rear_right_knee" joint="rear_right_knee"/>
  </actuator>
  <sensor>
    <gyro name="gyro" site="imu"/>
    <velocimeter name="velocity" site="imu"/>
    <framezaxis name="up" objtype="xbody" objname="world" reftype="site" refname="imu"/>
  </sensor>
  <keyframe>
    <key name="standing" qpos="0 0 0.3 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
